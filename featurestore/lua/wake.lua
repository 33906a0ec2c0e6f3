-- Take the lease, KEYS[2], for ARGV[1] milliseconds, if it is free and users are pending in KEYS[1].
local pending = redis.call('ZCARD', KEYS[1])
if pending > 0 and redis.call('SET', KEYS[2], 'trigger', 'NX', 'PX', ARGV[1]) then return pending end
return 0
