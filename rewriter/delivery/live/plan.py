"""The path by which pickles of format 1 name the function that reads a plan."""

from rewriter.delivery.plans.plan import plan_from_json

__all__ = ["plan_from_json"]
