"""Drive the review page with a script that answers from the true labels."""
