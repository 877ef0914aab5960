"""Carries an edit to the copies of a function: `# Copied from` comments, and the files made from a modular one."""
