"""Jinja2 templates for packages, pull-request text and reports."""
