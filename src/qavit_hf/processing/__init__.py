"""Images, questions and chats as the host's tensors."""
