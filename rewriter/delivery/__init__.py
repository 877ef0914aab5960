"""Takes edits to where they are wanted: a built model, a file, a package or a patch."""
