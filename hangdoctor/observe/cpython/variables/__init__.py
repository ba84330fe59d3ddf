"""The values of variables: those that ranks are compared by, the short ones that `--locals` shows, and polled paths."""
