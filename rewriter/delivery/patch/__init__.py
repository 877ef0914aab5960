"""`rewriter diff`: the edits as a patch for the repository that holds the code."""
