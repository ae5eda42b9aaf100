"""Storage as it really is: locks that lapse, object stores that go down, and files that get damaged."""
