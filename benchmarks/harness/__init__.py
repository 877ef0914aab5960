"""Builds, traces and compares models for the benchmarks. It shares no code with the rewriter or its checker."""
