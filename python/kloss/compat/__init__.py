"""Drop-ins with other libraries' signatures and conventions. docs/migration.md compares them."""
