"""The scene survey: which way is up, where the floor is, and from where a scan is seen well."""
