"""Readers and writers of files, with one module for each format. All of them return and take LPS mm."""
