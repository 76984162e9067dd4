"""The harness: a stand-in relay, a scripted agent, and the real service on a virtual clock."""
