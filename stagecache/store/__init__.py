"""The only code that writes under the root."""
