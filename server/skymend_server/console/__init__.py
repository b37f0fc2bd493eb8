"""The operator's web console: a front end to the operator service, with no capability that the commands lack."""
