"""The public operations, composed from the packages below."""
