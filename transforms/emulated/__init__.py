"""Values that leave the graph, shapes that depend on data, and loops over either."""
