"""Writes a rewritten model as a package that needs torch and transformers alone.

`contents` turns the plan of a load-time rewrite into the definitions that a package carries, `overlay` and `code`
write them as source, `checkpoint` adds the model's other files, `checking` tries the result in a fresh process, and
`build` runs those steps. `support` is copied into each package, and `probe` is what the fresh process runs.
"""
