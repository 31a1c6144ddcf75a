"""The exit statuses of the `glowplug` command."""

OK = 0
FAILED = 1
BAD_INPUT = 2
# What a shell reports for a program that Ctrl-C ended.
INTERRUPTED = 130
