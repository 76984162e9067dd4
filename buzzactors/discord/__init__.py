"""Discord, with OpenAB's behaviour and config file."""
