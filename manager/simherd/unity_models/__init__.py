"""Models as Unity runs them: their contract, and what each inference engine gets right."""
