--include clock
-- KEYS[1] ranks pending users by their first click. KEYS[2] holds a mark that each further click raises.
local mark = string.format('%d', math.max(now, (tonumber(redis.call('HGET', KEYS[2], ARGV[1])) or 0) + 1))
redis.call('HSET', KEYS[2], ARGV[1], mark)
return redis.call('ZADD', KEYS[1], 'NX', mark, ARGV[1])
