"""Works out all that a user's hook can depend on, so that Inductor's cache can stay on."""
