"""The zip file that holds a capture and its reports."""
