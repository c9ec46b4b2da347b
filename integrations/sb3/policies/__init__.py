"""The policies that SB3 trains. Each is a `TreePolicyBase`, and holds its tree in a `Head`."""
