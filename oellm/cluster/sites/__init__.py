"""What oellm knows of each site: its profile, its storage rules, and the first steps of a new user."""
