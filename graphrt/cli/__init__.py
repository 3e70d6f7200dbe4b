"""The `graphrt` command. Results go to standard output, and everything else to standard error."""
