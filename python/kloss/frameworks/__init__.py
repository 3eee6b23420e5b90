"""Adapters for training frameworks, which are imported only with them. See docs/frameworks.md."""
