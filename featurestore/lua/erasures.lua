-- ARGV holds pairs of a time and a user. This is a script only so that it can run when Redis is full.
return redis.call('ZADD', KEYS[1], 'GT', unpack(ARGV))
