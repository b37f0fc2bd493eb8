"""Public key infrastructure: keys, certificates, memberships and invitations."""
