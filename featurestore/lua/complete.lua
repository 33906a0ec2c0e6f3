--include served
-- KEYS[2], the count of steps, becomes KEYS[3], the mark of coverage, and keeps its expiry.
-- ARGV[3] is the count expected and ARGV[4] names the publication, so that a repeat of this script succeeds too.
if redis.call('GET', KEYS[3]) == ARGV[4] then return 1 end
if redis.call('GET', KEYS[2]) ~= ARGV[3] then return {'lost'} end
redis.call('SET', KEYS[2], ARGV[4], 'KEEPTTL')
redis.call('RENAME', KEYS[2], KEYS[3])
version.complete = true
redis.call('SET', KEYS[1], cjson.encode(state))
return 1
