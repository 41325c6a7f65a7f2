"""Run a workgroup whose threads work in teams, as `ir/team_ops.py` defines them.

Each squad runs until it must wait, and then another does. A copy or a product moves its data when
it begins, but counts as done only for those who have waited for it, or heard from one who has.
Whoever else touches its memory is at fault. So one run judges every order that a card might take.
"""
