"""What the trainers' integrations share: folders that several writers fill, and that appear whole."""
