"""The stages that every send passes: resolve, repair, build, commit and dispatch, receipt."""
