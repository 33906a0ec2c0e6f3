-- ARGV holds pairs of a user and the mark that they had when they were taken; '*' stands for any mark.
local settled = 0
for at = 1, #ARGV, 2 do
  local user, taken = ARGV[at], ARGV[at + 1]
  local mark = redis.call('HGET', KEYS[2], user)
  if not mark or mark == taken or taken == '*' then
    redis.call('HDEL', KEYS[2], user)
    settled = settled + redis.call('ZREM', KEYS[1], user)
  else
    redis.call('ZADD', KEYS[1], 'XX', mark, user)
  end
end
return settled
