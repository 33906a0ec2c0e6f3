--include state
-- ARGV[2] is a model version, which must be served.
if not state then return {'emptied'} end
local version = state.served[ARGV[2]]
if not version then return {'retired'} end
