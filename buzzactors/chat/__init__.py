"""What any chat is to the core: messages in, replies out, and the actor that sends them."""
