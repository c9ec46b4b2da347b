"""The policies that SB3 trains, which public.py has.

Each is a `TreePolicyBase` (base.py) of on_policy.py or off_policy.py, and holds its tree in a `Head`, which
adapts the core's `TreeActor`.
"""
