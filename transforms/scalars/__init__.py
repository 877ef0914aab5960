"""Python numbers and flags that come from tensor values."""
