"""Adapters for other libraries. Each module imports the library it adapts."""
