"""Where a job's results go: a format says what a result looks like, and a file or a folder of parts holds them."""
