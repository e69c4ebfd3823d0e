"""The measuring pass, which finds and stores the facts about each sample that an order depends on."""
