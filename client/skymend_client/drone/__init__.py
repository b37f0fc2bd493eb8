"""The service on a companion computer: enrolment, the connection to the server, and background jobs."""
