"""From files to records: finding them, parsing them, and reading chats and tasks."""
