-- Hold the lease, KEYS[1], as ARGV[1] for ARGV[2] milliseconds; or, with 0, give it up if it is still ours.
if ARGV[2] ~= '0' then return redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2]) end
if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('UNLINK', KEYS[1]) end
