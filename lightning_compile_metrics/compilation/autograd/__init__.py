"""Makes the backward pass of a compiled graph behave as eager autograd does."""
