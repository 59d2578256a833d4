"""Every private name of a dependency that this package uses, with its reason. One file per dependency."""
