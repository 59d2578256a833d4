"""Every private name of a dependency that the plugin uses, with its reason. One file per dependency."""
