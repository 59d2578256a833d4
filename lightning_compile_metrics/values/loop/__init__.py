"""All that touches Lightning's loops. The rest of the package sees their events, and a `Position`."""
