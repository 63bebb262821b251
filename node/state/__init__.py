"""What a node stores: its database, journal, policy, catalog, approvals, ledger, audit log and releases."""
