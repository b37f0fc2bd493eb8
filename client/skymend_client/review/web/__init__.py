"""The review page, and the HTTP routes of its views."""
