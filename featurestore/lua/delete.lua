--include state
-- The other keys belong to version ARGV[2], which may have been promoted again since they were listed.
if state and state.served[ARGV[2]] then return {'served'} end
return redis.call('UNLINK', unpack(KEYS, 2))
