"""Plans the rewrite of a built model. A rewrite at load time and a package both apply such a plan."""
