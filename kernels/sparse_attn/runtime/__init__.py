"""On the host: plans and their cache, operators, checks, and the facts about a device."""
