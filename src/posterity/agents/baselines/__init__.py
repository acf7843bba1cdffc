"""Published agents to compare against, each written on the protocol of `agents.tabular`."""
