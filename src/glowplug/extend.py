"""What a third party needs to add a back end or a kernel."""
